# Usage: sh checked_nvcc.sh nvcc ARGUMENTS...
#
# Runs an nvcc command that compiles one file, and fails if a kernel in that file uses host code.
# nvcc gives a host function or variable the address 0 in device code, and its optimiser then deletes
# whatever leads there, often the whole kernel. Its warnings cannot tell: there is none inside a
# constexpr function, and there are many for code that no kernel reaches. So this script also
# compiles the file to unoptimised PTX, which find_host_code.awk searches.

case " $* " in *" -DOPGRAFT_NO_KERNEL_CHECK"[\ =]*) exec "$@" ;; esac

scratch=$(mktemp -d) || exit
trap 'rm -rf "$scratch"' EXIT
trap 'exit 1' HUP INT TERM

# Leaves one PTX file in $scratch for each architecture of the command.
compile_to_ptx() {
  targets=$(echo "$*" | grep -oE '(arch|architecture)[= ]((compute|sm)_[0-9]+[af]?|native)' |
    sed 's/.*[= ]//' | sort -u)
  is_value=
  for argument; do  # Removes the options that choose the targets and the output files.
    shift
    if [ "$is_value" ]; then
      is_value=
      continue
    fi
    case $argument in
      -o | -MF | -MT | -gencode | --generate-code | -arch | --gpu-architecture | -code) is_value=1 ;;
      -gencode=* | --generate-code=* | -arch=* | --gpu-architecture=* | -code=*) ;;
      -c | -MD | -MMD | -G | -lineinfo | --generate-line-info | -keep | --keep) ;;
      *) set -- "$@" "$argument" ;;
    esac
  done
  for target in ${targets:-""}; do
    "$@" ${target:+"-arch=$target"} -ptx -G -w -o "$scratch/for_$target.ptx" || return
  done
}

compile_to_ptx "$@" >"$scratch/log" 2>&1 &
"$@"
status=$?
wait $!
ptx_status=$?
[ $status = 0 ] || exit $status

if [ $ptx_status != 0 ]; then
  echo "warning: the kernels were not checked for host code, since nvcc -G fails on them:" >&2
  cat "$scratch/log" >&2
  exit 0
fi
for ptx in "$scratch"/*.ptx; do
  awk -f "$(dirname "$0")/find_host_code.awk" "$ptx" >&2 && continue
  # make must not take the object file as up to date.
  while [ $# -gt 1 ] && [ "$1" != -o ]; do shift; done
  [ "$1" = -o ] && rm -f "$2"
  exit 1
done
