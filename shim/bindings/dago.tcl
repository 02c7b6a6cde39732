# The agent's commands, for Tcl. docs/languages.md describes them.
package require Tcl 8.6-

namespace eval dago {
    namespace export setdata getdata result go mail_result query require var unwind_agent agent_send \
        attach why_denied
}

# A jail that observes the machine has its own files under DAGO_ROOT.
proc dago::Own {path} {
    return [lindex [array get ::env DAGO_ROOT] 1]$path
}

# Sends one request and returns the body of its answer. Both are bytes.
proc dago::ask {verb args} {
    set plain [if {$verb in {result seal service agent_send}} {lrange $args 0 end-1} {set args}]
    if {[string first \0 [join $plain ""]] >= 0} {
        throw DAGO "$verb: a value holds a NUL byte; encode it, or keep it in a file"
    }
    # Tcl has no Unix sockets, so the shim carries the bytes.
    set link [open "|[Own /dago/dago-shim] ask" r+b]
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
    set seal [expr {[lindex $args 0] in {-seal --seal}}]
    set line [Encode 0 "[join [lrange $args $seal end]]\n"]
    for {set start 0} {$start < [string length $line]} {incr start 1048576} {
        set piece [string range $line $start $start+1048575]
        ask result [if {$seal} {ask seal $piece} {set piece}]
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

# Returns true, or a list of {name wanted has} for the pairs that are not met.
proc dago::require pairs {
    foreach pair $pairs {
        if {[llength $pair] != 2} {
            return -code error {wrong # args: should be "require {{name value} ...}"}
        }
    }
    set unmet [Triples [Ask require {*}[concat {*}$pairs]]]
    if {[llength $unmet]} {return $unmet} {return true}
}

# Returns a list of {name value status}.
proc dago::query {} {
    Triples [Ask query]
}

# Makes one of the host's shares appear, and returns its place.
proc dago::attach {name} {
    Ask attach $name
}

proc dago::why_denied {} {
    Ask why_denied
}

proc dago::var {verb name args} {
    switch -- "$verb [llength $args] [string trimleft [lindex $args 1] -]" {
        "get 0 " {Ask getvar $name}
        "set 1 " {expr {[Ask setvar $name [lindex $args 0]] eq "set"}}
        "set 3 if" {expr {[Ask setvar $name [lindex $args 0] [lindex $args 2]] eq "set"}}
        default {
            return -code error {wrong # args: should be "var get name" or "var set name value ?-if old?"}
        }
    }
}

# Runs a granted command, and returns its output as exec would, or false for a failed transaction.
proc dago::call {name arguments {stdin ""}} {
    regexp {^(\d+)\x00([^\x00]*)\x00(.*)$} \
        [Ask service $name [llength $arguments] {*}$arguments $stdin] -> status errors output
    if {$status != 0 && $output ne "false\n"} {
        throw DAGO "$name failed with status $status: [string trim $errors]"
    }
    puts -nonewline stderr $errors
    regsub {\n$} $output ""
}

apply {{} {
    foreach name [glob -nocomplain -tails -directory [Own /run/dago/bin] *] {
        # One that is named like a command of Tcl's or ours is left to dago::call.
        if {[namespace which $name] eq ""} {
            proc $name args "call [list $name] \$args"
            namespace export $name
        }
    }
} ::dago}

# A Tcl script inside runs at the global level, as with source. Any other agent runs as a program.
proc dago::unwind_agent args {
    set fields [Named {authmethod authkey cryptmethod cryptkey crypttext} $args]
    set answer [Ask unwind tclsh {*}$fields]
    if {[string match script\0* $answer]} {
        tailcall uplevel #0 [string range $answer 7 end]
    }
    flush stdout
    exec [Own /dago/bin/unwind_agent] --authkey [string trim [lindex $fields 1]] \
        << [lindex $fields 4] >@ stdout 2>@ stderr
}

# Returns the child's ID. Its code is Tcl, unless it has a #! line.
proc dago::agent_send args {
    lassign [Named {to method wait children code} $args] to method wait children code
    if {![string match #!* $code]} {
        set code "package require dago; namespace import dago::*; $code"
    }
    Ask agent_send $to $method $wait $children child.tcl $code
}

# The value of the option of each of these names, or else nothing.
proc dago::Named {names words} {
    set given {}
    foreach {option value} $words {
        if {[string trimleft $option -] ni $names} {
            return -code error -level 2 "bad option \"$option\": must be -[join $names {, -}]"
        }
        dict set given [string trimleft $option -] $value
    }
    lmap name $names {if {[dict exists $given $name]} {dict get $given $name}}
}

proc dago::Triples answer {
    lmap {name second third} [split $answer \0] {list $name $second $third}
}

# As ask, but with texts.
proc dago::Ask {verb args} {
    Decode 0 [ask $verb {*}[lmap field $args {Encode 0 $field}]]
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
