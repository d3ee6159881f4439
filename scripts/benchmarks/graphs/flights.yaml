# The flights from New York in January 2013. forecasts.py writes both tables, and adds `predict`.
nodes:
  flight:
    file: flights.csv
    id: id
    time: asked  # Two hours before it is due to leave.
    features:
      hour: numeric
      distance: numeric
      origin: category
      carrier: category
      dep_delay: {type: numeric, known: left}
      arr_delay: {type: numeric, known: landed}
  weather:
    file: weather.csv
    id: id
    time: time
    features:
      temp: numeric
      dewp: numeric
      humid: numeric
      wind_speed: numeric
      precip: numeric
      pressure: numeric
      visib: numeric
edges:
  plane:
    file: flights.csv
    src: {type: flight, column: id}
    dst: {type: plane, column: tailnum}
  airline:
    file: flights.csv
    src: {type: flight, column: id}
    dst: {type: carrier, column: carrier}
  leaves:
    file: flights.csv
    src: {type: flight, column: id}
    dst: {type: origin, column: origin}
  lands:
    file: flights.csv
    src: {type: flight, column: id}
    dst: {type: destination, column: dest}
  measured:
    file: weather.csv
    src: {type: weather, column: id}
    dst: {type: origin, column: origin}
