from experiments.benchmarking import pytorch

pytorch.find()
