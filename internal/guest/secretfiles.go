//go:build linux

package guest

import (
	"crypto/rand"
	"errors"
	"os"
	"strings"
)

// secretsDir has the files of the running commands' secrets. It is in memory and in no save, and nobody but root can
// list it.
const secretsDir = "/dev/.sandbox-secrets"

// secretFiles are the paths of one command's files.
type secretFiles []string

// moveToFiles puts the value of each of the named variables in a file for user, and the file's path in the variable.
func moveToFiles(env map[string]string, names []string, user identity) (files secretFiles, _ error) {
	for _, name := range names {
		value, path := env[name], secretsDir+"/"+rand.Text()
		if strings.Contains(value, "\n") {
			value += "\n" // OpenSSH refuses a key whose last line does not end
		}
		env[name] = path
		files = append(files, path)
		err := errors.Join(os.MkdirAll(secretsDir, 0o711), os.WriteFile(path, []byte(value), 0o400))
		if err == nil && user.uid != 0 {
			err = os.Lchown(path, user.uid, -1)
		}
		if err != nil {
			files.remove()
			return nil, err
		}
	}
	return files, nil
}

func (files secretFiles) remove() {
	for _, path := range files {
		os.Remove(path)
	}
}
