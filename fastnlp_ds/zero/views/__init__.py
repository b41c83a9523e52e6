"""Parameters that are views of other memory: transposed, or overlapping another parameter or a buffer."""
