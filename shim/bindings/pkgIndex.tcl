package ifneeded dago 1.0 [list source [file join $dir dago.tcl]]
