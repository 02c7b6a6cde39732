#!/usr/bin/env perl
# Visits the hosts of `route`, skips those that it can't reach, and lists where it has been.
use strict;
use warnings;
use dago;

print "hello from $ENV{DAGO_HOST}\n";
my @seen = (@{ getdata 'seen', [] }, $ENV{DAGO_HOST});
setdata seen => \@seen;

my @route = split ' ', getdata 'route', '';
while (my $host = shift @route) {
    setdata route => "@route";
    eval { go $host } or warn $@;
    result 'skipped', $host;
}
result 'visited', @seen;
