# The agent's commands, for Perl. docs/languages.md describes them.
package dago;

use strict;
use warnings;
use Exporter 'import';
use Socket qw(AF_UNIX MSG_NOSIGNAL SHUT_WR SOCK_STREAM pack_sockaddr_un);

our @EXPORT    = qw(setdata getdata result sealed_result go mail_result query var unwind_agent agent_send attach why_denied);
our @EXPORT_OK = qw(ask call);

# Only a jail that observes the machine has this.
my $ROOT = $ENV{DAGO_ROOT} // '';
my $SOCKET = $ROOT ? '127.0.0.54' : '/run/dago/socket';
my ($FAMILY, $ADDRESS) = $ROOT
    ? (Socket::AF_INET(), Socket::pack_sockaddr_in(6154, Socket::inet_aton($SOCKET)))
    : (AF_UNIX, pack_sockaddr_un($SOCKET));
my $PIECE  = 1 << 20;

# Sends one request and returns the body of its answer.
sub ask {
    my ($verb, @fields) = map { _bytes($_) } @_;
    _fail("$verb: a value holds a NUL byte; encode it, or keep it in a file")
        if grep { /\0/ } $verb =~ /\A(?:result|seal|service|agent_send)\z/ ? @fields[0 .. $#fields - 1] : @fields;
    local $!;
    my $link;
    socket($link, $FAMILY, SOCK_STREAM, 0) && binmode($link) && connect($link, $ADDRESS)
        or _fail("$verb: can't reach DAGO at $SOCKET: $!");
    my $request = join "\0", $verb, @fields;
    while (length $request) {
        my $sent = send $link, $request, MSG_NOSIGNAL;
        defined $sent or $!{EINTR} or _fail("$verb: can't write to DAGO: $!");
        substr $request, 0, $sent // 0, '';
    }
    shutdown $link, SHUT_WR;
    my $answer = do { local ($/, $.); readline($link) // '' };
    return $answer if $answer =~ s/\A\+//;
    _fail("$verb: " . (length $answer ? substr $answer, 1 : 'DAGO gave no answer'));
}

sub setdata {
    @_ == 2 or _fail('usage: setdata NAME, TEXT or setdata NAME, [ITEMS]');
    my ($name, $value) = @_;
    ref $value eq 'ARRAY' ? ask('setarray', $name, @$value) : ask('setdata', $name, $value);
    return 1;
}

# A text, a reference to an array, or the default.
sub getdata {
    my ($name, $default) = @_;
    my ($kind, @items) = split /\0/, ask('getdata', $name), -1;
    return $default if $kind eq 'unset';
    return \@items if defined $default ? ref $default eq 'ARRAY' : $kind eq 'array';
    return join "\n", @items;
}

sub result {
    my $line = join(' ', map { _bytes($_) } @_) . "\n";
    ask('result', substr $line, 0, $PIECE, '') while length $line;
    return 1;
}

sub sealed_result {
    my $line = join(' ', map { _bytes($_) } @_) . "\n";
    ask('result', ask('seal', substr $line, 0, $PIECE, '')) while length $line;
    return 1;
}

sub go {
    my ($host, %options) = @_;
    my $wait = delete $options{wait};
    _fail('usage: go HOST or go HOST, wait => TIME') if %options;
    _leave('go', $host, $wait // ());
}

sub mail_result {
    _leave('mail_result', @_);
}

# Call it as dago::require, since Perl has a require of its own. It gives whether all pairs are met,
# or in list context a [name, wanted, has] for each that is not.
sub require {
    my @unmet = _triples(ask('require', @_));
    return wantarray ? @unmet : !@unmet;
}

# A reference to a hash of name => [value, status].
sub query {
    return {map { shift(@$_) => $_ } _triples(ask('query'))};
}

# Makes one of the host's shares appear, and returns its place.
sub attach {
    return ask('attach', @_);
}

sub why_denied {
    return ask('why_denied');
}

sub _triples {
    my @fields = split /\0/, shift, -1;
    return map { [splice @fields, 0, 3] } 1 .. @fields / 3;
}

sub var {
    my ($verb, $name, $value, %options) = @_;
    return ask('getvar', $name) if $verb eq 'get' && @_ == 2;
    my $expected = delete $options{if};
    _fail('usage: var get => NAME or var set => NAME, VALUE, if => OLD') if $verb ne 'set' || %options;
    return ask('setvar', $name, $value, $expected // ()) eq 'set';
}

# Runs a granted command, and gives its output, or nothing for a transaction that failed. A last
# argument that is a reference to a text is its standard input.
sub call {
    my ($name, @arguments) = @_;
    my $stdin = ref $arguments[-1] eq 'SCALAR' ? ${pop @arguments} : '';
    my ($status, $errors, $output) = split /\0/, ask('service', $name, scalar @arguments, @arguments, $stdin), 3;
    _fail("$name failed with status $status: $errors") if $status && $output ne "false\n";
    print STDERR $errors;
    return $status ? () : $output;
}

# A Perl script inside runs in the package main, as with do. Any other agent runs as a program.
sub unwind_agent {
    my %given = @_;
    my @fields = map { delete $given{$_} // '' } qw(authmethod authkey cryptmethod cryptkey crypttext);
    _fail('usage: unwind_agent authkey => KEY, crypttext => TEXT') if %given;
    my ($kind, $script) = split /\0/, ask('unwind', 'perl', @fields), 2;
    if ($kind eq 'script') {
        my $value = eval "package main; no strict; no warnings;\n#line 1 unwound-agent\n$script";
        die $@ if $@;
        return $value;
    }
    open my $program, '|-', "$ROOT/dago/bin/unwind_agent", '--authkey', $fields[1] or _fail("unwind_agent: $!");
    print {$program} $fields[4];
    return close($program) || _fail('unwind_agent: the agent inside failed with status ' . ($? >> 8));
}

# Gives the child's ID. Its code is Perl, unless it has a #! line or is an archive.
sub agent_send {
    my ($to, $code, %options) = @_;
    my @fields = map { delete $options{$_} // '' } qw(method wait children);
    _fail('usage: agent_send HOST, CODE, wait => TIME, children => COUNT') if %options;
    return ask('agent_send', $to, @fields, 'child.pl', $code);
}

sub _leave {
    # The process ends without running its exit code. Perl has no call that flushes every handle,
    # but it does so before an exec, and this one can only fail.
    { no warnings; local ($!, $ENV{PATH}) = (0, '/'); exec {'/'} '/' }
    ask(@_);
}

# As in a file's name: bytes stay as they are, and decoded text becomes UTF-8.
sub _bytes {
    my ($value) = @_;
    _fail('expected a text, not ' . (ref $value || 'undef'))
        if !defined $value || ref($value) =~ /\A(?:ARRAY|HASH|CODE|SCALAR)\z/;
    $value = "$value";
    utf8::encode($value) if utf8::is_utf8($value);
    return $value;
}

sub _fail {
    CORE::require Carp;
    Carp::croak(@_);
}

1;
