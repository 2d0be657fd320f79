"""One file a family: config translation, tensor names and image layout."""
