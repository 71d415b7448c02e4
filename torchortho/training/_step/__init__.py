"""What happens around a step of an optimizer to which a regularizer is attached."""
