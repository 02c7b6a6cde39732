# shellcheck shell=bash
perl -Mstrict -Mthreads -MPOSIX -MFile::Temp=tempfile -MIO::Socket::INET -l - <<'PERL'
print defined getpwuid($<) ? "user" : "none", " ", scalar getprotobyname("tcp");
print threads->create(sub { 6 * 7 })->join, " ", strftime("%F %Z", localtime 0), " ", setlocale(LC_ALL, "");
my $server = IO::Socket::INET->new(LocalAddr => "localhost", Listen => 1, Proto => "tcp") or die $!;
fork or print({ IO::Socket::INET->new("localhost:" . $server->sockport) } "sent"), exit;
print scalar readline $server->accept;
print flock(scalar tempfile(), 2);
PERL
