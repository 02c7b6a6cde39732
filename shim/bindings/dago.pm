# The agent's commands, for Perl. docs/languages.md describes them.
package dago;

use strict;
use warnings;
use Exporter 'import';
use Socket qw(AF_UNIX MSG_NOSIGNAL SHUT_WR SOCK_STREAM pack_sockaddr_un);

our @EXPORT    = qw(setdata getdata result go mail_result);
our @EXPORT_OK = qw(ask);

my $SOCKET = '/run/dago/socket';
my $PIECE  = 1 << 20;

# Sends one request and returns the body of its answer.
sub ask {
    my ($verb, @fields) = map { _bytes($_) } @_;
    _fail("$verb: a value holds a NUL byte; encode it, or keep it in a file")
        if $verb ne 'result' && grep { /\0/ } @fields;
    local $!;
    my $link;
    socket($link, AF_UNIX, SOCK_STREAM, 0) && binmode($link) && connect($link, pack_sockaddr_un($SOCKET))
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

sub go {
    my ($host, %options) = @_;
    my $wait = delete $options{wait};
    _fail('usage: go HOST or go HOST, wait => TIME') if %options;
    _leave('go', $host, $wait // ());
}

sub mail_result {
    _leave('mail_result', @_);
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
    require Carp;
    Carp::croak(@_);
}

1;
