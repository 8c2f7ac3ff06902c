# A subfolder of pictures for each class, on a frozen encoder. It downloads 90 MB the first time.
data:
  path: data/photos
encoder: facebook/dinov2-small  # the default
show_mistakes: true             # thumbnails in the report
