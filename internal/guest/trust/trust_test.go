//go:build linux

package trust

import (
	"bytes"
	"fmt"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/proto/cabundle"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

func TestTheSubjectHashIsOpenSSLs(t *testing.T) {
	identity, err := egress.NewIdentity()
	require.NoError(t, err)
	openssl := exec.CommandContext(t.Context(), testenv.Tool(t, "openssl"), "x509", "-noout", "-subject_hash")
	openssl.Stdin = bytes.NewReader(identity.Certificate())
	want, err := openssl.Output()
	require.NoError(t, err)
	hash, err := subjectHash(cabundle.Certificates(identity.Certificate())[0])
	require.NoError(t, err)
	assert.Equal(t, string(want), fmt.Sprintf("%08x\n", hash))
}
