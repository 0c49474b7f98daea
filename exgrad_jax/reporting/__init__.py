"""Tables, plots and a page, from run folders alone."""
