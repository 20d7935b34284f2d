"""A dump as one offline web page."""
