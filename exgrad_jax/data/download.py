"""The official CIFAR archives, downloaded once, checked and cached."""

from pathlib import Path

from exgrad_jax.data.cache import cache_folder

BASE_URL = "https://www.cs.toronto.edu/~kriz/"
ARCHIVES = {
    "cifar10": ("cifar-10-binary.tar.gz", "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),
    "cifar100": ("cifar-100-binary.tar.gz", "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"),
}
_TIMEOUT_SECONDS = 10


def fetch(name: str) -> Path:
    """The archive's path in the cache. pooch moves a download there only once its checksum is right."""
    import pooch

    file, checksum = ARCHIVES[name]
    url, cache = BASE_URL + file, cache_folder()
    advice = "Get the archive another way and give it, or its folder, as --data=PATH."
    try:
        downloader = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS, chunk_size=2**20)
        return Path(pooch.retrieve(url, f"sha256:{checksum}", fname=file, path=cache, downloader=downloader))
    except ValueError as error:
        raise OSError(f"The download of {url} has the wrong checksum, and was discarded.\n{advice}") from error
    except OSError as error:
        raise OSError(f"Could not download {url} to {cache} ({type(error).__name__}).\n{advice}") from error
