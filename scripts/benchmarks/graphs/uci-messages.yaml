# The messages of an online community of students (SNAP's CollegeMsg).
edges:
  wrote:
    file: messages.txt.gz
    header: false
    delimiter: " "
    src: {type: user, column: 0}
    dst: {type: user, column: 1}
    time: 2
