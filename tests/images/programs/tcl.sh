# shellcheck shell=bash
cat >main.tcl <<'TCL'
puts "[clock format 0 -format {%Y %H %Z} -timezone :America/Lima] [clock format 0 -format %H]"
puts "[encoding system] [exec echo a | tr a b] [expr {$tcl_platform(user) ne {}}]"
proc accept {channel args} {set ::heard [gets $channel]}
set server [socket -server accept -myaddr 127.0.0.1 0]
set client [socket localhost [lindex [fconfigure $server -sockname] 2]]
puts $client hello; flush $client
vwait heard; puts $heard
TCL
tclsh main.tcl
