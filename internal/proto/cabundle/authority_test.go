package cabundle

import (
	"encoding/base64"
	"encoding/pem"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

func newAuthority(t testing.TB) Authority {
	identity, err := egress.NewIdentity()
	require.NoError(t, err)
	authority, err := NewAuthority(identity.Certificate(), "first")
	require.NoError(t, err)
	return authority
}

func TestAMarkFitsOnlyTheVerySameFileInTheSameSandbox(t *testing.T) {
	a, root := newAuthority(t), newAuthority(t).PEM()
	for name, original := range map[string][]byte{"/etc/ssl/cert.pem": root, "/jdk/cacerts": KeyStore(root)} {
		file := provider.Entry{Path: name, Mode: 0o644, ModTime: time.Unix(5, 0)}
		added, err := a.AddTo(file, original, true)
		require.NoError(t, err)
		again, err := a.AddTo(file, added, true)
		require.NoError(t, err)
		assert.Nil(t, again)

		rest, isUnchanged := a.RemoveFrom(file, added)
		assert.Equal(t, original, rest)
		assert.True(t, isUnchanged)

		for _, change := range []func(*Authority, *provider.Entry){
			func(a *Authority, _ *provider.Entry) { a.sandbox = "later" },
			func(_ *Authority, e *provider.Entry) { e.Path = "/moved" + e.Path },
			func(_ *Authority, e *provider.Entry) { e.Mode = 0o600 },
			func(_ *Authority, e *provider.Entry) { e.UID = 1 },
			func(_ *Authority, e *provider.Entry) { e.ModTime = time.Unix(6, 0) },
		} {
			a, file := a, file
			change(&a, &file)
			rest, isUnchanged = a.RemoveFrom(file, added)
			assert.Equal(t, original, rest)
			assert.False(t, isUnchanged)
		}

		unmarked, err := a.AddTo(file, original, false)
		require.NoError(t, err)
		_, isUnchanged = a.RemoveFrom(file, unmarked)
		assert.False(t, isUnchanged)
	}
}

func TestOnlyTheAuthorityIsRemovedFromABundle(t *testing.T) {
	a := newAuthority(t)
	own, other := string(a.PEM()), string(newAuthority(t).PEM())
	withTrust := string(pem.EncodeToMemory(&pem.Block{Type: "TRUSTED CERTIFICATE", Bytes: append(slices.Clone(a.der), 0x30, 0)}))
	for text, want := range map[string]string{
		other + own + other + own:                         other + other,
		"# mine\n" + own + "tail":                         "# mine\ntail",
		"# sandbox gateway ABC\n" + withTrust + other:     other,
		"-----BEGIN nothing\n" + own + "-----BEGIN ":      "-----BEGIN nothing\n-----BEGIN ",
		"\x00" + base64.StdEncoding.EncodeToString(a.der): "\x00" + base64.StdEncoding.EncodeToString(a.der),
	} {
		rest, isUnchanged := a.RemoveFrom(provider.Entry{Path: "/etc/ssl/bundle"}, []byte(text))
		assert.Equal(t, want, string(rest))
		assert.False(t, isUnchanged)
	}
}

// From version 18, Java comes with a store that keytool writes with these options.
func TestJavaReadsWhatIsAddedToEachKindOfStore(t *testing.T) {
	a, dir := newAuthority(t), t.TempDir()
	keytool := func(args ...string) string {
		cmd := exec.CommandContext(t.Context(), testenv.Tool(t, "keytool"), args...)
		cmd.Dir = dir
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return string(output)
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "root.pem"), newAuthority(t).PEM(), 0o644))
	for kind, options := range map[string]string{
		"jks":       "-storetype jks",
		"open":      "-storetype pkcs12 -J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE -J-Dkeystore.pkcs12.macAlgorithm=NONE",
		"protected": "-storetype pkcs12",
	} {
		store := " -storepass changeit -keystore " + kind
		keytool(strings.Fields("-importcert -noprompt -alias theirs -file root.pem " + options + store)...)
		original, err := os.ReadFile(filepath.Join(dir, kind))
		require.NoError(t, err)
		added, err := a.AddTo(provider.Entry{Path: "/cacerts"}, original, true)
		if kind == "protected" {
			assert.ErrorIs(t, err, errKeyStore)
			continue
		}
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(dir, kind), added, 0o644))
		listing := keytool(strings.Fields("-list" + store)...)
		assert.Regexp(t, `(?m)^theirs, .*trustedCertEntry`, listing)
		assert.Regexp(t, `(?m)^sandbox-gateway \w+, .*trustedCertEntry`, listing)
	}
}

func FuzzRemoveFrom(f *testing.F) {
	a := newAuthority(f)
	f.Add(a.PEM())
	f.Add(KeyStore(a.PEM()))
	f.Fuzz(func(t *testing.T, contents []byte) {
		for _, name := range []string{"/cacerts", "/bundle"} {
			rest, _ := a.RemoveFrom(provider.Entry{Path: name}, contents)
			assert.LessOrEqual(t, len(rest), 2*len(contents)+32)
		}
	})
}
