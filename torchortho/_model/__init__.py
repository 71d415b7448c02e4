"""Reading and altering an ``nn.Module``: its layers, names, weights, shards and thin layers."""
