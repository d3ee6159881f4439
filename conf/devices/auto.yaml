graph: auto
features: auto
compute: auto
