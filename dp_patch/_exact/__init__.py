"""One exact call: the forward runs once, on tensors that are spread over the devices."""
