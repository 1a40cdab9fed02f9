// Package power holds the test that cuts an emulated host's power, which `make test-power` runs.
package power
