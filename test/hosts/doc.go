// Package hosts has only tests, which use the command as people do on a host with systemd and AppArmor. They run in an
// emulated one. `make test-hosts` runs them.
package hosts
