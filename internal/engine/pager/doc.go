// Package pager gives a restored Firecracker machine its memory through userfaultfd: first the pages that the guest
// touches, and then the rest, after which the machine needs the pager no more.
//
// A page that the pager has not installed stops whoever touches it, so a guest reads nothing that was not read
// successfully here. The kernel charges each page to the monitor's cgroup, whichever process installs it.
//
// The monitor is not trusted. It shares the userfaultfd, so it can send any events, take them first, or make reads
// block. The pager therefore checks every address, limits its work, and can be closed in the middle of a read.
package pager
