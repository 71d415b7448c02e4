"""Optimizers for loss(W) + alpha·penalty(W). The backward pass supplies the loss's gradient."""
