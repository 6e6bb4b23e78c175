"""The model in torch: loading, adapters, tree attention and the loss."""
