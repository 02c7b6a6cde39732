#!/usr/bin/env tclsh
# Visits the hosts of `route`, skips those that it can't reach, and lists where it has been.
package require dago
namespace import dago::*

puts "hello from $env(DAGO_HOST)"
set seen [list {*}[getdata -array seen {}] $env(DAGO_HOST)]
setdata -array seen $seen

set route [getdata route ""]
while {[llength $route]} {
    set route [lassign $route host]
    setdata route $route
    try {go $host} trap DAGO why {
        puts stderr $why
        result skipped $host
    }
}
result visited {*}$seen
