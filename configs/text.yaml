# Free text, on a frozen pretrained encoder. It downloads 90 MB the first time.
data:
  path: data/tickets.csv
  target: team
  text: body  # needed only beside other features
# finetune: true  # trains the encoder too, which pays from some thousands of rows
