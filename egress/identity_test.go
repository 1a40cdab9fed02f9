package egress

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The identity in testdata/v1 has a dummy key, and must never be regenerated.
func storedIdentity(t *testing.T) []byte {
	stored, err := os.ReadFile("testdata/v1/dummy-identity.pem")
	require.NoError(t, err)
	return stored
}

func TestAVersion1Identity(t *testing.T) {
	var id Identity
	require.NoError(t, id.UnmarshalBinary(storedIdentity(t)))
	assert.Equal(t, "sandbox_placeholder_7fd4d41b24035767dfe15b097ca05b88", id.Placeholder("API_KEY"),
		"resumed guests hold this in their memory")
	leaf, err := id.leaf("a.test")
	require.NoError(t, err)
	require.NoError(t, id.root.CheckSignature(x509.ECDSAWithSHA256, leaf.Leaf.RawTBSCertificate, leaf.Leaf.Signature))
	again, err := id.MarshalBinary()
	require.NoError(t, err)
	assert.Equal(t, string(storedIdentity(t)), string(again))
}

func TestALaterIdentityIsRefused(t *testing.T) {
	for complaint, stored := range map[string][]byte{
		"has version 2, and this release reads up to 1; upgrade": pem.EncodeToMemory(&pem.Block{Type: versionBlock,
			Bytes: []byte("2")}),
		`has a "LATER", which version 1 lacks; upgrade`: slices.Concat(storedIdentity(t),
			pem.EncodeToMemory(&pem.Block{Type: "LATER"})),
	} {
		err := new(Identity).UnmarshalBinary(stored)
		require.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, complaint)
	}
}
