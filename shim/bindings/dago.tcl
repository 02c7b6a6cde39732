# The agent's commands, for Tcl. docs/languages.md describes them.
package require Tcl 8.6-

namespace eval dago {
    namespace export setdata getdata result go mail_result
}

# Sends one request and returns the body of its answer. Both are bytes.
proc dago::ask {verb args} {
    if {$verb ne "result" && [string first \0 [join $args ""]] >= 0} {
        throw DAGO "$verb: a value holds a NUL byte; encode it, or keep it in a file"
    }
    # Tcl has no Unix sockets, so the shim carries the bytes.
    set link [open {|/dago/dago-shim ask} r+b]
    try {
        puts -nonewline $link [join [list $verb {*}$args] \0]
        close $link write
        set answer [read $link]
    } finally {
        close $link
    }
    if {[string index $answer 0] ne "+"} {
        throw DAGO "$verb: [Decode 0 [string range $answer 1 end]]"
    }
    string range $answer 1 end
}

proc dago::setdata args {
    lassign [Options "setdata ?-array? ?-binary? name value" {array binary} {2} $args] name value
    set items [lmap item [if {$array} {set value} {list $value}] {Encode $binary $item}]
    ask [expr {$array ? "setarray" : "setdata"}] [Encode 0 $name] {*}$items
}

# A text, a list, or the default. With no default, a name that is not set is an error.
proc dago::getdata args {
    set words [Options "getdata ?-array? ?-binary? name ?default?" {array binary} {1 2} $args]
    lassign $words name default
    set items [lassign [split [ask getdata [Encode 0 $name]] \0] kind]
    set items [lmap item $items {Decode $binary $item}]
    if {$kind ne "unset"} {
        return [if {$array || $kind eq "array"} {set items} {lindex $items 0}]
    }
    if {[llength $words] == 1} {
        throw DAGO "getdata: $name is not set"
    }
    return $default
}

proc dago::result args {
    set line [Encode 0 "[join $args]\n"]
    for {set start 0} {$start < [string length $line]} {incr start 1048576} {
        ask result [string range $line $start $start+1048575]
    }
}

proc dago::go args {
    if {[llength $args] == 3 && [lindex $args 0] in {-wait --wait}} {
        Leave go [lindex $args 2] [lindex $args 1]
    } elseif {[llength $args] == 1} {
        Leave go {*}$args
    } else {
        return -code error {wrong # args: should be "go ?-wait time? host"}
    }
}

proc dago::mail_result args {
    Leave mail_result {*}$args
}

proc dago::Leave {verb args} {
    # The process ends without running its exit code, so nothing may stay in a buffer.
    foreach channel [chan names] {
        if {[chan pending output $channel] > 0} {
            flush $channel
        }
    }
    ask $verb {*}[lmap field $args {Encode 0 $field}]
}

# Sets a variable of the caller's for each of the flags, and returns the words after them.
proc dago::Options {usage flags counts words} {
    set count 0
    while {[string match -* [lindex $words $count]]
        && [string trimleft [lindex $words $count] -] in $flags} {
        incr count
    }
    set given [lmap word [lrange $words 0 $count-1] {string trimleft $word -}]
    foreach flag $flags {
        uplevel 1 [list set $flag [expr {$flag in $given}]]
    }
    if {[llength $words] - $count ni $counts} {
        return -code error -level 2 "wrong # args: should be \"$usage\""
    }
    lrange $words $count end
}

proc dago::Encode {binary text} {
    if {$binary} {set text} {encoding convertto utf-8 $text}
}

proc dago::Decode {binary bytes} {
    if {$binary} {set bytes} {encoding convertfrom utf-8 $bytes}
}

package provide dago 1.0
