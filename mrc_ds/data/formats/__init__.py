"""One module per family of file formats. Each yields records; none judges them."""
