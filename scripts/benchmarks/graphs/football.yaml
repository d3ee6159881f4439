# Men's international matches. forecasts.py writes matches.csv, and adds `predict`.
edges:
  match:
    file: matches.csv
    src: {type: team, column: home_team}
    dst: {type: team, column: away_team}
    time: date
    features:
      neutral: category
      tournament: category
      home_score: {type: numeric, known: after}
      away_score: {type: numeric, known: after}
