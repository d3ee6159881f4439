# MovieLens, as in docs/links-and-time.md.
nodes:
  movie:
    file: movies.csv
    id: movieId
    features: {title: text, genres: tags}
    embedding: {min_degree: 5}
  user: {embedding: false}
edges:
  rated:
    file: ratings.csv
    src: {type: user, column: userId}
    dst: {type: movie, column: movieId}
    time: timestamp
