kind: synthetic
name: mag
