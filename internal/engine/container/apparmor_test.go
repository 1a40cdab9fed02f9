//go:build linux

package container

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAProfileNamesOnlyTheAgent(t *testing.T) {
	_, text := appArmorProfile("/home/a b/{x}\"\n/sandbox-agent", "/cache")
	assert.Contains(t, text, ` "/home/a b/\x7bx\x7d\x22\x0a/sandbox-agent" flags=`)
	name, text := appArmorProfile("/cache/agents/1", "/cache")
	assert.Contains(t, text, ` "/cache/agents/*" flags=`)
	later, _ := appArmorProfile("/cache/agents/2", "/cache")
	assert.Equal(t, name, later)

	shipped, err := os.ReadFile("../../../deploy/apparmor/sandbox-agent")
	require.NoError(t, err)
	assert.Equal(t, fmt.Sprintf(profileFormat, "sandbox-agent", "/usr/{,local/}bin/sandbox-agent"), string(shipped))
}
