//go:build linux

package systemd

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAPathNamesItsUnits(t *testing.T) {
	const user = "/user.slice/user-1000.slice"
	for path, want := range map[string]location{
		"/": {}, "": {}, "/docker/a.scope": {},
		"/system.slice/app.service/host":               {"app.service", "/system.slice/app.service", "", "app.service", "system.slice"},
		"/system.slice/a.scope/system.slice/b.service": {"a.scope", "/system.slice/a.scope", "", "a.scope", "system.slice"},
		user + "/session-3.scope":                      {"session-3.scope", user + "/session-3.scope", "", "session-3.scope", "user-1000.slice"},
		user + "/user@1000.service/app.slice/term.scope": {
			"term.scope", user + "/user@1000.service/app.slice/term.scope",
			"user@1000.service", "user@1000.service", "user-1000.slice",
		},
	} {
		assert.Equal(t, want, locate(path), path)
	}
}
