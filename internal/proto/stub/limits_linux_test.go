package stub

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheHierarchiesToMountFollowTheKernel(t *testing.T) {
	for membership, want := range map[string]map[string]string{
		"":                             nil,
		"0::/\n":                       nil,
		"2:net_cls:/\n1:cpu:/\n0::/\n": nil,
		"4:name=systemd:/\n3:cpu,cpuacct:/a:b\n2:memory:/\n1:devices:/\n0::/\n": {"cpu": "cpu,cpuacct", "memory": "memory"},
	} {
		assert.Equal(t, want, v1Hierarchies(membership), membership)
	}
}
