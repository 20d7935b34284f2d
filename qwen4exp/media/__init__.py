"""From the files of images and videos to the patches that the vision tower takes."""
