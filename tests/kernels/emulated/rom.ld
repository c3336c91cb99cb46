/* One ROM that ends at 4 GiB: the kernels, then the 64 KiB in which the processor starts. */
SECTIONS {
  .text 0xfff00000 : { *(.text*) *(.rodata*) *(.data.rel.ro*) *(.got*) }
  .data : { *(.data*) *(.bss*) }
  .boot 0xffff0000 : { *(.boot) }
  /DISCARD/ : { *(.eh_frame*) *(.note*) }
}
ASSERT(SIZEOF(.data) == 0, "a ROM cannot hold variables")
