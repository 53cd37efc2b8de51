"""A job takes one file from its source to its published outputs, whatever goes wrong."""
