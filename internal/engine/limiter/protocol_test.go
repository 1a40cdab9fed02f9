//go:build linux

package limiter

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The library and the installed agent may be different builds of one plan version.
func TestAKillKeepsItsKeysOnTheWire(t *testing.T) {
	var asked report
	var answered request
	require.NoError(t, json.Unmarshal([]byte(`{"Shed": true}`), &asked))
	require.NoError(t, json.Unmarshal([]byte(`{"HasShed": true}`), &answered))
	assert.True(t, asked.WantsKill)
	assert.True(t, answered.HasKilled)
}
