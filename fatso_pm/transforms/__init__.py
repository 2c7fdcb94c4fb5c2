"""Map free coordinates onto a constraint set: its affine hull, a chart, whitening, projection."""
