kind: tables
