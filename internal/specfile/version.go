package specfile

import (
	"errors"
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"
)

// newestVersion is the latest format that this release reads. A file that names no version has version 1.
const newestVersion = 1

// checkVersion refuses a file of a later format. It runs before the keys are checked, since a later
// format may have other keys.
func checkVersion(root *yaml.Node) error {
	if root.Kind != yaml.MappingNode {
		return nil
	}
	for pair := range slices.Chunk(root.Content, 2) {
		if pair[0].Value != "version" {
			continue
		}
		var version Count
		if unmarshalScalar(followAlias(pair[1]), &version) != nil || version < 1 {
			return fmt.Errorf("line %d: the version is that of the file's format; write %d, or leave it out",
				pair[0].Line, newestVersion)
		}
		if version > newestVersion {
			return fmt.Errorf("%w: the file has version %d, and this release reads up to %d; upgrade",
				errors.ErrUnsupported, version, newestVersion)
		}
	}
	return nil
}
