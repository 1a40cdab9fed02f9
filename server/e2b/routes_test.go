package e2b_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/server/e2b"
)

func TestReleasedRoutesStay(t *testing.T) {
	control, inGuest := e2b.Routes()
	var routes []string
	for _, pattern := range control {
		routes = append(routes, "control "+pattern)
		for _, name := range e2b.Parameters[pattern] {
			routes = append(routes, "control "+pattern+"?"+name)
		}
	}
	for _, pattern := range inGuest {
		routes = append(routes, "guest "+pattern)
	}
	recorded, err := os.ReadFile("testdata/routes.txt")
	require.NoError(t, err)
	assert.ElementsMatch(t, strings.Split(strings.TrimSpace(string(recorded)), "\n"), routes,
		"Those only in list A have been released: put them back. Those only in list B are new: add each as a line to "+
			"testdata/routes.txt.")
}
