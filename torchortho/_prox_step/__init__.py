"""The proximal step that the optimizers and ``attach`` share: its algorithm, state and checks."""
