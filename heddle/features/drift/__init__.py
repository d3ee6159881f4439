"""How newer data differs from the data of training. docs/refreshing.md gives the rules."""
