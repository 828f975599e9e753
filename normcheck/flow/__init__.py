"""What a model's graph needs of its inputs, worked out from its sketch with no runtime: sizes, values and branches."""
