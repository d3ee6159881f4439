# Ergast's Formula 1 tables. forecasts.py adds their folder and `predict`.
nodes:
  driver:
    file: drivers.csv
    id: driverId
    features: {dob: date, nationality: category}
  constructor:
    file: constructors.csv
    id: constructorId
    features: {nationality: category}
  race:
    file: races.csv
    id: raceId
    short_rows: pad
    missing: ['\N']
    time: date
    time_of_day: time  # The labels count a race on an example's own day as its future.
    features: {round: numeric}
  result:
    file: results.csv
    id: resultId
    time: {from: race}
    features:
      grid: numeric
      position: numeric
      positionOrder: numeric
      points: numeric
      laps: numeric
      rank: numeric
      statusId: category
  standing:
    file: driver_standings.csv
    id: driverStandingsId
    time: {from: race}
    features: {points: numeric, position: numeric, wins: numeric}
  qualifying:
    file: qualifying.csv
    id: qualifyId
    time: {from: race}
    features: {position: numeric}
  team_standing:
    file: constructor_standings.csv
    id: constructorStandingsId
    time: {from: race}
    features: {points: numeric, position: numeric, wins: numeric}
edges:
  result_driver:
    file: results.csv
    src: {type: result, column: resultId}
    dst: {type: driver, column: driverId}
  result_constructor:
    file: results.csv
    src: {type: result, column: resultId}
    dst: {type: constructor, column: constructorId}
  result_race:
    file: results.csv
    src: {type: result, column: resultId}
    dst: {type: race, column: raceId}
  standing_driver:
    file: driver_standings.csv
    src: {type: standing, column: driverStandingsId}
    dst: {type: driver, column: driverId}
  standing_race:
    file: driver_standings.csv
    src: {type: standing, column: driverStandingsId}
    dst: {type: race, column: raceId}
  qualifying_driver:
    file: qualifying.csv
    src: {type: qualifying, column: qualifyId}
    dst: {type: driver, column: driverId}
  qualifying_constructor:
    file: qualifying.csv
    src: {type: qualifying, column: qualifyId}
    dst: {type: constructor, column: constructorId}
  qualifying_race:
    file: qualifying.csv
    src: {type: qualifying, column: qualifyId}
    dst: {type: race, column: raceId}
  team_standing_constructor:
    file: constructor_standings.csv
    src: {type: team_standing, column: constructorStandingsId}
    dst: {type: constructor, column: constructorId}
  team_standing_race:
    file: constructor_standings.csv
    src: {type: team_standing, column: constructorStandingsId}
    dst: {type: race, column: raceId}
