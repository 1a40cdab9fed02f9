//go:build linux

package container

import (
	"encoding/json"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/engine/image"
)

// Memory snapshots and state directories hold these, so the texts must never be changed.
func TestVersion1IsReadAsItWasReleased(t *testing.T) {
	var state checkpointState
	const stateText = `{"firstId":65536,"agent":"0123456789abcdef","runtime":{}}`
	require.NoError(t, json.Unmarshal([]byte(stateText), &state))
	assert.Equal(t, checkpointState{65536, "0123456789abcdef", json.RawMessage("{}")}, state)
	assert.Equal(t, "sandbox-agent.zst", packedAgentFile)

	var record changesRecord
	const recordText = `{"firstId":65536,"disk":"/disk","upper":"/upper","hostDirs":["/usr"]}`
	require.NoError(t, json.Unmarshal([]byte(recordText), &record))
	assert.Equal(t, changesRecord{FirstID: 65536, Disk: "/disk", Upper: "/upper", HostDirs: []string{"/usr"}}, record)

	launch := Launch{SharesKernel: true, image: &image.Image{Mutable: true, Layers: []string{t.TempDir()}}}
	have, err := launch.currentNeeds(t.Context())
	require.NoError(t, err)
	assert.Equal(t, []string{
		"CPU features", "architecture", "engine", "kernel", "running as root", "the checkpoint's format",
		"the image's directory",
	}, slices.Sorted(maps.Keys(have)))
}
