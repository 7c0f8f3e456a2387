"""The descriptor network: bodies and heads."""
