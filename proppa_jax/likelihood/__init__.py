"""One module for each way of scoring data, all with the signature in `base`."""
