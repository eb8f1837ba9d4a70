# Values that share their first token, text after the value, and every kind of group.
version: 1
groups:
  colour:
    template: The ground is {value}.
    values:
      blue: {synonyms: [navy]}
      light blue:
      light green:
  bar:
    kind: yes-no
    values:
      yes: {sentence: It has a bar.}
      no: {sentence: It has no bar.}
  spots:
    kind: any-of
    template: It has a {value} spot.
    none: It has no spot.
    values: [red, yellow]
