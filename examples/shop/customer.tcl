#!/usr/bin/tclsh
# Goes from its master's host to the shop, buys, and sends the receipt home as a new agent.
# The numbers are the steps of the Agent Tcl paper; DAGO does the first three.
package require dago
namespace import dago::*

if {$env(DAGO_HOP) == 0} {
    setdata master [var get location]
    setdata recipient [var get recipient]
    go [getdata shop]
}

# 4, 5a
set verdict [require {{buy command} {buy_catalog command} {credits 1} {cryptmethods age}}]
if {$verdict ne "true"} {
    result "the shop falls short: $verdict"
    exit 1
}

# 5b
result "for sale: [list {*}[buy_catalog]]"
set reply [buy -item [getdata item] -accounttype credits -for [getdata recipient]]
if {$reply eq "false"} {
    result "no sale"
    exit 1
}

# 6, 7; step 8 is the child's visit
append reply \n {result "paid $cost at $time; order $track is due at $eta"}
result "receipt: [agent_send -to [getdata master] -method ssh -code $reply]"
